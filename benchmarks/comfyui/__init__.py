"""The measurements that start ComfyUI, each in a process of its own."""
