"""What Python asks of Linux beyond plain files, sockets and signals. The core has native/os/."""
