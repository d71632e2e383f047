"""The release. It is also in torch_ext/shardline/_version.py; //tests:wheel_test compares them."""

VERSION = "0.1.0"
