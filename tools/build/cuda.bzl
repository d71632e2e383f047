"""Compiles CUDA sources with the pinned nvcc."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")

_FLAGS = [
    "--compile",
    "--std=c++20",
    "--optimize=2",
    "--compiler-options=-fPIC,-fvisibility=hidden",
    "--generate-code=arch=compute_80,code=sm_80",
    "--generate-code=arch=compute_90,code=[sm_90,compute_90]",
]

def _cuda_object_impl(ctx):
    toolchain = find_cpp_toolchain(ctx)
    output = ctx.actions.declare_file(ctx.label.name + ".pic.o")
    host_compiler = toolchain.compiler_executable.removesuffix("gcc") + "g++"
    ctx.actions.run_shell(
        # nvcc needs an absolute path for the host compiler.
        command = 'exec %s --compiler-bindir="$PWD/%s" "$@"' % (ctx.file._nvcc.path, host_compiler),
        arguments = _FLAGS + [ctx.file.src.path, "--output-file", output.path],
        inputs = depset([ctx.file.src] + ctx.files._toolkit, transitive = [toolchain.all_files]),
        outputs = [output],
        mnemonic = "CudaCompile",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([output]))]

cuda_object = rule(
    implementation = _cuda_object_impl,
    doc = "An object file for sm_80, sm_90 and, through PTX, newer GPUs. Link it to @cuda//:cudart.",
    attrs = {
        "src": attr.label(allow_single_file = [".cu"], mandatory = True),
        "_nvcc": attr.label(default = "@cuda//:env/bin/nvcc", allow_single_file = True),
        "_toolkit": attr.label(default = "@cuda//:nvcc_files"),
    },
    toolchains = use_cpp_toolchain(),
)
