"""Third parties' headers, which gcc parses once for all the units that use them."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")

def _precompiled_header_impl(ctx):
    # gcc reads NAME.h.gch in place of NAME.h beside it, if it was compiled with the same options.
    header = ctx.actions.declare_file(ctx.label.name + ".h")
    compiled = ctx.actions.declare_file(header.basename + ".gch")
    ctx.actions.write(header, "".join(["#include <%s>\n" % name for name in ctx.attr.headers]))

    toolchain = find_cpp_toolchain(ctx)
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    context = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )
    flags = cc_common.get_memory_inefficient_command_line(
        feature_configuration = features,
        action_name = "c++-compile",
        variables = cc_common.create_compile_variables(
            cc_toolchain = toolchain,
            feature_configuration = features,
            user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + ctx.attr.copts,
            system_include_directories = context.system_includes,
            use_pic = True,
        ),
    )
    ctx.actions.run(
        executable = toolchain.compiler_executable,
        # -MD records the headers, so that -fpch-deps can tell Bazel that a unit depends on them.
        arguments = flags + ["-MD", "-MF/dev/null", "-xc++-header", header.path, "-o", compiled.path],
        inputs = depset([header], transitive = [context.headers, toolchain.all_files]),
        outputs = [compiled],
        mnemonic = "Precompile",
    )
    own = cc_common.create_compilation_context(headers = depset([header, compiled]))
    merged = cc_common.merge_compilation_contexts(compilation_contexts = [own, context])
    return [DefaultInfo(files = depset([header])), CcInfo(compilation_context = merged)]

precompiled_header = rule(
    implementation = _precompiled_header_impl,
    doc = "Makes NAME.h, which includes `headers`. A unit takes it with `-include`.",
    attrs = {
        "copts": attr.string_list(doc = "What the units get besides the build's own options."),
        "deps": attr.label_list(providers = [CcInfo]),
        "headers": attr.string_list(),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
