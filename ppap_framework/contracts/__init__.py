"""All that a plugin author reads: tasks, backbones, priors, kinds of expert, rules and hooks."""
