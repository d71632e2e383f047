"""`shardline doctor --train`: does what users do, and compares the result with plain PyTorch.

The command's process is a *supervisor*, and the ranks that train are its children. So a rank may
crash, hang or be killed without ending the command, or the job of a launcher that started it.
"""
