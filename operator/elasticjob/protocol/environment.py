"""Names the environment variables that an agent sets for the processes that it starts.

Every Python in a worker pod imports this as it starts, so it imports nothing itself.
"""

REPORTS_VARIABLE = "ELASTICJOB_REPORTS"  # the prefix of a worker's report files; what the worker starts inherits it
CHANNEL_VARIABLE = "ELASTICJOB_CHANNEL"  # the path of the socket on which the agent listens for that worker
FORK_SERVER_VARIABLE = "ELASTICJOB_FORK_SERVER"  # set for the fork server only: its socket to the agent
# Set for a new worker whose round has a mode. It has four words: the mode, the round's true world size or 0 if the
# worker starts ahead of a round, the full world size, and the steps that the job has taken.
LOADING_VARIABLE = "ELASTICJOB_LOADING"
EXCHANGES_FILE = "exchanges"  # in the agent's folder: the collectives that the script has run while it loaded
COMMAND_SUFFIX = ".command"  # after a worker's prefix: the file with its folder and its command, as JSON
SAME_RUN_FILE = "same-run"  # a worker creates it in the agent's folder when it begins to train in SameRun mode
ROUND_VARIABLE = "ELASTICJOB_ROUND"  # the number of the worker's round; its authentication is bound to it
RUN_VARIABLE = "ELASTICJOB_RUN_ID"  # the job's name with a part of its UID. It owns the job's checkpoints
CHECKPOINT_URL_VARIABLE = "ELASTICJOB_CHECKPOINT_URL"  # the job's checkpointUrl
CHECKPOINT_FOLDER_VARIABLE = "ELASTICJOB_CHECKPOINT_FOLDER"  # the folder in the job's status.checkpoint
HIDDEN_FOLDER = ".elasticjob"  # in a framework's output folder, and at the checkpointUrl
MACHINE_VARIABLE = "ELASTICJOB_MACHINE"  # the Kubernetes node that the pod runs on
TRAINER_VARIABLE = "ELASTICJOB_TRAINER"  # a digest of the trainer's image and variables, which shows an edit of those
RECORDING_VARIABLE = "ELASTICJOB_RECORDING"  # set in a rehearsal only: the folder in which workers record their steps
