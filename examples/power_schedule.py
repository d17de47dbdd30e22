"""DID with another deletion schedule: the chance that a token has been deleted by time t is raised to a power.

did train tiny data.train=DIR objective.name=examples.power_schedule:PowerSchedule objective.power=2
"""

from did_megatron.extend import DID, key


class PowerSettings(DID.Settings):
    power: float = key(2.0, "Above 1, training and sampling spend more time on nearly whole texts.", gt=0, le=8)


class PowerSchedule(DID):
    Settings = PowerSettings

    def noise_level(self, t):
        # DID derives the loss's weight and the sampler's steps from this.
        return super().noise_level(t) ** self.settings.power
