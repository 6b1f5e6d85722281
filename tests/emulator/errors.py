"""What the emulator raises."""


class Fault(Exception):
    """The program did something that a GPU forbids or leaves undefined."""

    status = "LAUNCH_FAILED"

    def __init__(self, message, status=None):
        super().__init__(message)
        self.status = status or self.status


class Refusal(Fault):
    """The PTX may be valid, but guessing at its meaning could pass a wrong kernel."""

    status = "NOT_SUPPORTED"
