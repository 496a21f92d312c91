#include "server/daemon.h"

int main(int argc, char **argv)
{
    return qd_daemon_main(argc, argv);
}
