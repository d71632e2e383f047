"""The macros that the modules' BUILD files share."""

load("//third_party:unity.bzl", "unity_library")

def _precompiled(name):
    """The options and the dependency with which a unit takes one of //tools/build's headers."""
    return ["-fpch-deps", "-include", "tools/build/%s.h" % name], [Label("//tools/build:" + name)]

def _library_arguments(deps, copts = [], **kwargs):
    """Under a sanitizer a library takes a precompiled header. What users get is built without."""
    more_copts, more_deps = [
        select({Label("//tools/build:sanitizer"): values, "//conditions:default": []})
        for values in _precompiled("library_headers")
    ]
    return dict(copts = copts + more_copts, deps = deps + more_deps, **kwargs)

def sources(name = "sources"):
    """Lists the files of a package and its folders, for the test of the direction of dependencies."""
    folders = native.subpackages(include = ["*"], allow_empty = True)
    native.filegroup(
        name = name,
        srcs = native.glob(["**"], exclude = ["**/__pycache__/**"]) +
               ["//%s/%s:%s" % (native.package_name(), folder, name) for folder in folders],
        visibility = ["//:__subpackages__"],
    )

def cc_folder(name, stems = ["*"], exclude = [], deps = [], **kwargs):
    """A library of the package's C++ files, which are compiled as one unit.

    Parsing abseil's and Protobuf's headers takes longer than compiling a file's own code, so this
    builds several times as fast. In return, private names must be unique within the library.

    Args:
      name: The library's name.
      stems: Patterns of the files' names, without their endings. Tests are left out, and so is
        test_*, unless the library is `testonly`.
      exclude: Patterns of further files to leave out, in the same form.
      deps: Other libraries. Abseil is always among them.
      **kwargs: As for unity_library.
    """
    exclude = exclude + ["*_test"] + ([] if kwargs.get("testonly") else ["test_*"])

    def files(*endings):
        return native.glob(
            [stem + ending for stem in stems for ending in endings],
            exclude = [stem + ending for stem in exclude for ending in endings],
            allow_empty = True,
        )

    rule = unity_library if len(files(".cc")) > 1 else native.cc_library
    rule(
        name = name,
        srcs = files(".cc"),
        hdrs = files(".h"),
        textual_hdrs = files(".inc") + kwargs.pop("textual_hdrs", []),
        **_library_arguments(deps + ["@abseil"], **kwargs)
    )

def cc_unit_test(name, deps, srcs = [], size = "small", **kwargs):
    """A googletest program of NAME.cc and `srcs`."""
    copts, headers = _precompiled("test_headers")
    native.cc_test(
        name = name,
        size = size,
        srcs = [name + ".cc"] + srcs,
        copts = copts,
        deps = deps + headers + ["//core/base:test_matchers", "@cc//:gtest"],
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
        **_library_arguments(["@protobuf"] + imports.values(), **kwargs)
    )

def pytest_test(name, files = None, data = [], tags = [], **kwargs):
    """Runs `files`, or else NAME.py, under pytest. Several run at once, starting in that order."""
    tests = files or [name + ".py"]
    main = Label("//tools/build:pytest_main.py")
    native.py_test(
        name = name,
        srcs = tests + [main],
        main = main,
        args = ["$(location %s)" % test for test in tests],
        data = data + ["@python//:packages"],
        tags = tags if "asan" in tags else tags + ["no-sanitizer"],
        **kwargs
    )
