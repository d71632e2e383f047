{ global: _ZN9shardline3sdk*; local: *; };
