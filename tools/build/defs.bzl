"""The macros that the modules' BUILD files share."""

def sources(name = "sources"):
    """Lists the package's files for the test that checks the direction of dependencies."""
    native.filegroup(
        name = name,
        srcs = native.glob(["**"], exclude = ["**/__pycache__/**"]),
        visibility = ["//tests:__pkg__"],
    )

def cc_unit(name, srcs = [], deps = [], **kwargs):
    """A library of NAME.h and, where it exists, NAME.cc."""
    native.cc_library(
        name = name,
        srcs = srcs + native.glob([name + ".cc"], allow_empty = True),
        hdrs = [name + ".h"],
        deps = deps + ["@abseil"],
        **kwargs
    )

def cc_unit_test(name, deps, size = "small", **kwargs):
    """A googletest program of NAME.cc."""
    native.cc_test(
        name = name,
        size = size,
        srcs = [name + ".cc"],
        deps = deps + ["//core:test_matchers", "@cc//:gtest"],
        **kwargs
    )

def cc_proto(name, src, imports = {}, **kwargs):
    """A C++ library of the messages in one .proto file. `imports` maps files to their libraries."""
    stem = src.removesuffix(".proto")
    native.genrule(
        name = name + "_sources",
        srcs = [src] + imports.keys(),
        outs = [stem + ".pb.cc", stem + ".pb.h"],
        cmd = "$(location @cc//:env/bin/protoc) -I{0} --cpp_out=$(BINDIR)/{0} $(location {1})".format(Label("//:WORKSPACE").workspace_root or ".", src),
        tools = ["@cc//:env/bin/protoc"],
    )
    native.cc_library(
        name = name,
        srcs = [stem + ".pb.cc"],
        hdrs = [stem + ".pb.h"],
        deps = ["@protobuf"] + imports.values(),
        **kwargs
    )

def pytest_test(name, more_tests = [], data = [], **kwargs):
    """Runs NAME.py and the files in `more_tests` under pytest."""
    tests = [name + ".py"] + more_tests
    main = Label("//tools/build:pytest_main.py")
    native.py_test(
        name = name,
        srcs = tests + [main],
        main = main,
        args = ["$(location %s)" % test for test in tests],
        data = data + ["@python//:packages"],
        **kwargs
    )
