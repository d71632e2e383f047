"""Compiles CUDA kernels with the pinned nvcc, into an image for the driver to load."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")

_FLAGS = [
    "--fatbin",
    "--std=c++20",
    "--expt-relaxed-constexpr",
    "--Werror=all-warnings",
    # Only the multiply-adds that the source asks for, as on the CPU.
    "--fmad=false",
    "--no-compress",
    "--ptxas-options=--warn-on-spills",
    "--generate-code=arch=compute_80,code=sm_80",
    "--generate-code=arch=compute_90,code=[sm_90,compute_90]",
]

def _cuda_image_impl(ctx):
    toolchain = find_cpp_toolchain(ctx)
    image = ctx.actions.declare_file(ctx.label.name + ".fatbin")
    source = ctx.actions.declare_file(ctx.label.name + ".c")
    ctx.actions.run_shell(
        # nvcc needs an absolute path for the host compiler.
        command = '{0}/nvcc --compiler-bindir="$PWD/{1}g++" "$@" && {0}/bin2c {2} {3} >{4}'.format(
            ctx.file._nvcc.dirname,
            toolchain.compiler_executable.removesuffix("gcc"),
            "--const --type longlong --name " + ctx.attr.symbol,
            image.path,
            source.path,
        ),
        arguments = _FLAGS + ["--include-path=./" + ctx.label.workspace_root, ctx.file.src.path, "--output-file", image.path],
        inputs = depset(
            [ctx.file.src] + ctx.files._toolkit,
            transitive = [toolchain.all_files] +
                         [dep[CcInfo].compilation_context.headers for dep in ctx.attr.deps],
        ),
        outputs = [image, source],
        mnemonic = "CudaCompile",
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([source]))]

_cuda_image = rule(
    implementation = _cuda_image_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "src": attr.label(allow_single_file = [".cu"], mandatory = True),
        "symbol": attr.string(mandatory = True),
        "_nvcc": attr.label(default = "@cuda//:env/bin/nvcc", allow_single_file = True),
        "_toolkit": attr.label(default = "@cuda//:nvcc_files"),
    },
    toolchains = use_cpp_toolchain(),
)

def cuda_image(name, symbol, deps):
    """A library whose array `symbol` is NAME.cu for sm_80, sm_90 and, through PTX, newer GPUs."""
    _cuda_image(name = name + "_source", src = name + ".cu", symbol = symbol, deps = deps)
    native.cc_library(name = name, srcs = [name + "_source"])
