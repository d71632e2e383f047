"""DeepSpeed's monitors, which take series of numbers to TensorBoard, CSV, wandb and Comet."""
