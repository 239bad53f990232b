"""Reads a process that was listed a moment ago. One that has ended since has an empty name and command."""

import psutil


def name_of(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


def cmdline_of(process):
    try:
        return process.cmdline() or [""]
    except psutil.NoSuchProcess:
        return [""]
