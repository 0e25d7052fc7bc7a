"""Looks for a run's data and code without loading them, since a user's file may import JAX."""

from geopo.rewards.scoring import check_reward_name
from geopo.settings import Settings
from geopo.tasks.sources import check_source
from geopo.user_code import existing_file, file_of, names_user_code


def check_inputs(settings: Settings) -> None:
    sources, rewards = [*settings.data.train], [*settings.reward.name, *settings.reward.watch]
    if settings.prompt.shots:
        sources.append(settings.prompt.shots_from)
    if settings.data.eval and (evaluation := settings.eval).every:
        sources += settings.data.eval
        sets = [evaluation, *map(evaluation.for_set, evaluation.sets)]
        rewards += [own.reward for own in sets if own.reward]
    for source in sources:
        check_source(source)
    for reward in rewards:
        check_reward_name(reward)
    runner = settings.code.runner if "code" in rewards else ""
    for reference in filter(names_user_code, [*rewards, settings.environment.name, runner]):
        existing_file(file_of(reference))
