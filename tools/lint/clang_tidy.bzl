"""Runs clang-tidy on every C++ source of a target: `bazel build --config=tidy //...`."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load("@lint//:prefix.bzl", "PREFIX")

def _flags(context, local_defines, toolchain):
    return [
        "-xc++",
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

def _clang_tidy_impl(target, ctx):
    if CcInfo not in target:
        return []
    toolchain = find_cpp_toolchain(ctx)
    context = target[CcInfo].compilation_context
    stamps = []

    # Headers are checked through the sources that include them.
    for source in getattr(ctx.rule.files, "srcs", []):
        if not source.is_source or source.extension != "cc":
            continue
        stamps.append(ctx.actions.declare_file("%s.%s.tidy" % (ctx.label.name, source.basename)))
        ctx.actions.run_shell(
            command = 'stamp=$1; shift; "$@" >"$stamp" 2>&1 || { cat "$stamp"; exit 1; }',
            arguments = [stamps[-1].path, PREFIX + "/bin/clang-tidy", "--quiet", source.path, "--"] +
                        _flags(context, getattr(ctx.rule.attr, "local_defines", []), toolchain),
            inputs = depset(
                [source, ctx.file._config, ctx.file._program],
                transitive = [context.headers, toolchain.all_files],
            ),
            outputs = [stamps[-1]],
            mnemonic = "ClangTidy",
            progress_message = "Linting " + source.short_path,
        )
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attrs = {
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_program": attr.label(default = "@lint//:env/bin/clang-tidy", allow_single_file = True),
    },
    toolchains = use_cpp_toolchain(),
)
