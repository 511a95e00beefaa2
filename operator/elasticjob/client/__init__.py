"""Creates and follows jobs from the user's computer. The command and `elasticjob.Client` are both built on this.

It imports nothing here, so that the command starts quickly.
"""
