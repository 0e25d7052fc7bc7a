"""RL post-training of language models in JAX."""

from etils import epy

# Loaded on first use, so that `geopo --help` and a config error never wait for JAX.
with epy.lazy_api_imports(globals()):
    from geopo import rewards as rewards
    from geopo.config import default_config as default_config
    from geopo.config import load_config as load_config
    from geopo.errors import GeopoError as GeopoError
    from geopo.evaluating import evaluate as evaluate
    from geopo.graph import graph_advantages as graph_advantages
    from geopo.objectives import make_objective as make_objective
    from geopo.reporting.page import report as report
    from geopo.sweeping.loop import sweep as sweep
    from geopo.training.exporting import export as export
    from geopo.training.loop import train as train
    from geopo.training.saved_rollouts import load_rollout as load_rollout
