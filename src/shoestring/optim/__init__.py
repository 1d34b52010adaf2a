"""The update rules, their number formats, and the schedules of the learning rate, the loss scale and freezing."""
