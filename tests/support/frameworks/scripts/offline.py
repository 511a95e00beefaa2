"""Has the trackers write into the folder that OBSERVED names, and send nothing anywhere."""

import os

os.environ.update(
    MLFLOW_TRACKING_URI=f"file://{os.environ['OBSERVED']}/mlruns",
    MLFLOW_ALLOW_FILE_STORE="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_DIR=os.environ["OBSERVED"],
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)
