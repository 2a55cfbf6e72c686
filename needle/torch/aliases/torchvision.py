"""What `import torchvision` finds in a child process. It replaces itself in `sys.modules`."""

from needle.torch.aliases import install

if __name__ == "torchvision":
    install()
