workspace(name = "shardline")

# Bazel 7 downloads these three rule sets unless the workspace defines them.
[
    local_repository(
        name = name,
        path = "third_party/stand_ins/" + name,
    )
    for name in [
        "bazel_skylib",
        "rules_cc",
        "rules_python",
    ]
]

load("//third_party:repositories.bzl", "shardline_repositories")

shardline_repositories()

register_toolchains(
    "@cc//:toolchain",
    "//third_party:python_toolchain",
)
