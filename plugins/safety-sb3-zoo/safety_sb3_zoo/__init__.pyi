from .dpo import AbstractDPO as AbstractDPO
from .grpo import AbstractGRPO as AbstractGRPO
from .iqn import AbstractIQN as AbstractIQN
from .max_min import AbstractDQN2P as AbstractDQN2P
from .novelty import AbstractNoveltyDQN as AbstractNoveltyDQN, AbstractNoveltySAC as AbstractNoveltySAC
from .prioritized import PrioritizedReplayBuffer as PrioritizedReplayBuffer
