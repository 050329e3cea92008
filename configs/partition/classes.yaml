# Each client has exactly partition.classes classes.
name: classes
