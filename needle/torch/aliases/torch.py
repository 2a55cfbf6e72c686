"""What `import torch` finds in a child process. It replaces itself in `sys.modules`."""

from needle.torch.aliases import stand_in

if __name__ == "torch":
    stand_in()
