"""The host side of the engine. It plans steps ahead of the device, and reads their results later."""
