"""What a launcher costs a training job: stalls, goodput, step time and the hand-over."""
