"""`rehearse`: runs a script on this machine, undisturbed and then through changes, and compares the two runs.

`local` runs a job with the operator's rules and the real agent, `runs` steers such jobs, and `checks` judges them.
"""
