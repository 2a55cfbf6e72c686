"""What `import torchvision` finds in a child process. It replaces itself in `sys.modules`."""

from needle.torch.aliases import stand_in

if __name__ == "torchvision":
    stand_in()
