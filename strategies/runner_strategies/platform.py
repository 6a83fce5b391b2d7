"""A device, described so that vLLM can run on it."""

from attrs import frozen


@frozen(kw_only=True)
class DevicePlatform:
    """The facts from which the bridge makes a vLLM platform. The defaults describe the host's processor."""

    device_type: str = "cpu"
    """torch's name for the device. `torch.<device_type>` must be its runtime module."""
    module: str | None = None
    """A module that must be imported before torch knows the device, such as `torch_npu`."""
    needs: str = ""
    """What to install if that import fails."""
    dispatch_key: str = "CPU"
    """The key under which torch finds the device's operators."""
    collectives: str = "gloo"
    """The `torch.distributed` backend."""
    ray_resource: str = "GPU"
    """The Ray resource of which each rank takes one. vLLM places ranks only on what Ray calls accelerators."""
    visible_devices_variable: str | None = None
    """The environment variable that limits a process to some of the devices."""
    transfer_alignment: int = 1
    """A connector registers the KV cache only at an address that is a multiple of this many bytes."""
    transfer_protocol: str | None = None
    """Mooncake's transport for the device's memory. With one, Mooncake is the default connector and NIXL is refused."""
    transfer_splits_heads: bool = True
    """Whether each KV head is one piece of a page. If not, Mooncake refuses a peer whose ranks hold other heads."""
