"""Records a script's steps for a rehearsal, without its help. A job on a cluster never imports this."""
