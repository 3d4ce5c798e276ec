"""The methods that communicate, in their three forms: awaited, blocking and started.

Each method names an operation and passes its arguments on. The forms differ only in how they wait.
"""
