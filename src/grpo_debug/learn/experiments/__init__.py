"""One experiment for each topic. Its figures and its claims are functions of its measurements alone."""

from grpo_debug.learn.experiments import advantages, clipping, critics, kl, method, ratios, sampling

EXPERIMENTS = {
    experiment.topic: experiment
    for module in (sampling, advantages, clipping, ratios, kl, critics, method)
    for experiment in module.EXPERIMENTS
}
