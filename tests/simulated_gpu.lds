{ global: cu[A-Z]*; nccl[A-Z]*; Simulate*; local: *; };
