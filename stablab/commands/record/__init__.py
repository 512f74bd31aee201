"""The record command: keeping a few real calls of each numerical function while a program runs."""
