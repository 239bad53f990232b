"""warmpod's internals. The public interface is the command, the config file, HTTP and `actors.app:build`."""
