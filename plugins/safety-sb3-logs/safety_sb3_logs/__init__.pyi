from .bags import read_bag as read_bag
from .cloning import clone as clone
from .collecting import collect as collect
from .files import add_to_log as add_to_log, read_log as read_log
from .log import Log as Log
from .replaying import Replay as Replay, replay as replay
from .simulator import Simulator as Simulator, fit as fit
