"""The operator's rules for what else decides where pods run: Kueue, gang schedulers and autoscalers."""
