"""Runs clang-tidy on every C++ source of a target: `bazel build --config=tidy //...`."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load("@lint//:prefix.bzl", "PREFIX")

def _flags(context, local_defines, toolchain):
    return [
        "-std=c++20",
        "-Wthread-safety",
        "--no-default-config",
        "--target=" + toolchain.target_gnu_system_name,
        "--sysroot=" + toolchain.sysroot,
        "--gcc-toolchain=external/cc/env",
        "-isystem" + toolchain.sysroot + "/../../lib/gcc/%s/14.4.0/include/c++" % toolchain.target_gnu_system_name,
        "-isystem" + toolchain.sysroot + "/../../lib/gcc/{0}/14.4.0/include/c++/{0}".format(toolchain.target_gnu_system_name),
    ] + (
        ["-D" + define for define in context.defines.to_list()] +
        ["-D" + define.replace('\\"', '"') for define in local_defines] +
        ["-I" + path for path in context.includes.to_list()] +
        ["-iquote" + path for path in context.quote_includes.to_list()] +
        ["-isystem" + path for path in context.system_includes.to_list()]
    )

# clang writes absolute paths into a precompiled header, and each action has its own directory.
_ANY_DIRECTORY = {"PWD": "/proc/self/cwd"}

def _clang_header_impl(ctx):
    toolchain = find_cpp_toolchain(ctx)
    context = ctx.attr.header[CcInfo].compilation_context
    header = ctx.file.header
    compiled = ctx.actions.declare_file(ctx.label.name + ".pch")
    inputs = depset([ctx.file._program], transitive = [context.headers, toolchain.all_files])
    ctx.actions.run(
        executable = PREFIX + "/bin/clang",
        arguments = _flags(context, [], toolchain) +
                    ["-Xclang", "-fno-pch-timestamp", "-fpch-instantiate-templates"] +
                    ["-xc++-header", header.path, "-o", compiled.path],
        env = _ANY_DIRECTORY,
        inputs = inputs,
        outputs = [compiled],
        mnemonic = "Precompile",
    )
    return [DefaultInfo(files = depset([compiled])), OutputGroupInfo(inputs = inputs)]

clang_header = rule(
    implementation = _clang_header_impl,
    doc = "A `precompiled_header` in clang's format. Parsing is most of clang-tidy's work.",
    attrs = {
        "header": attr.label(allow_single_file = True, providers = [CcInfo]),
        "_program": attr.label(default = "@lint//:env/bin/clang-tidy", allow_single_file = True),
    },
    toolchains = use_cpp_toolchain(),
)

# The sources are joined, as the compiler gets them. They are copied and not included, because some
# checks look only at the main file. awk turns a line of the copy back into one of its source.
_COMMAND = """
stamp=$1 tidy=$2 sources=$3; shift 3
cat $sources >"$stamp.cc"
"$tidy" --quiet "$stamp.cc" -- "$@" >"$stamp" 2>&1 && exit
awk -F: -v OFS=: 'FILENAME != "'"$stamp"'" { file[NR] = FILENAME; line[NR] = FNR; next }
                  $1 ~ /tidy.cc$/ { $1 = file[$2]; $2 = line[$2] } 1' $sources "$stamp"
exit 1
"""

def _clang_tidy_impl(target, ctx):
    # Headers are checked through the sources that include them.
    files = getattr(ctx.rule.files, "srcs", []) + getattr(ctx.rule.files, "textual_hdrs", [])
    sources = depset([file for file in files if file.is_source and file.extension == "cc"])
    if CcInfo not in target or not sources:
        return []
    toolchain = find_cpp_toolchain(ctx)
    context = target[CcInfo].compilation_context
    stamp = ctx.actions.declare_file(ctx.label.name + ".tidy")
    ctx.actions.run_shell(
        command = _COMMAND,
        arguments = [stamp.path, PREFIX + "/bin/clang-tidy", " ".join([file.path for file in sources.to_list()])] +
                    ["-xc++", "-include-pch", ctx.file._header.path] +
                    _flags(context, getattr(ctx.rule.attr, "local_defines", []), toolchain),
        env = _ANY_DIRECTORY,
        inputs = depset(
            [ctx.file._config, ctx.file._header],
            transitive = [sources, context.headers, ctx.attr._header[OutputGroupInfo].inputs],
        ),
        outputs = [stamp],
        mnemonic = "ClangTidy",
        progress_message = "Linting %{label}",
    )
    return [OutputGroupInfo(clang_tidy = depset([stamp]))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attrs = {
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_header": attr.label(default = "//tools/lint:headers", allow_single_file = True),
    },
    toolchains = use_cpp_toolchain(),
)
