#include "server/program.h"

int main(int argc, char** argv) { return quantd::RunProgram(argc, argv, quantd::OpenDevices); }
