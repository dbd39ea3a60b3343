"""The host: it plans steps ahead of the device, and hears their results late."""
