from model_fixtures import *  # noqa: F403
