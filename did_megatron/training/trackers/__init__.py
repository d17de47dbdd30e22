"""Trackers, which are all callbacks: the console, metrics.jsonl, MLflow, TensorBoard and Weights & Biases."""

BASE = "did_megatron.training.callbacks:Callback"
BUILT_IN = {"tensorboard": f"{__name__}.tensorboard:TensorBoard", "wandb": f"{__name__}.wandb:WeightsAndBiases"}
