from hub_server import hub  # noqa: F401
from model_fixtures import *  # noqa: F403
