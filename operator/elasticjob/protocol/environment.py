"""The variables by which an agent tells the processes that it starts what they are.

Every Python in a worker pod imports this as it starts, so it imports nothing itself.
"""

REPORTS_VARIABLE = "ELASTICJOB_REPORTS"  # the prefix of a worker's report files; what the worker starts inherits it
CHANNEL_VARIABLE = "ELASTICJOB_CHANNEL"  # the path of the socket on which the agent listens for that worker
FORK_SERVER_VARIABLE = "ELASTICJOB_FORK_SERVER"  # set for the fork server only: its socket to the agent
# Set for a new worker under `resizePolicy: InPlace`: its round's true world size, or 0 if it starts ahead of a round.
LOADING_VARIABLE = "ELASTICJOB_LOADING"
MACHINE_VARIABLE = "ELASTICJOB_MACHINE"  # the Kubernetes node that the pod runs on
RECORDING_VARIABLE = "ELASTICJOB_RECORDING"  # set in a rehearsal only: the folder in which workers record their steps
