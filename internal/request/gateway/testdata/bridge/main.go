// Command bridge is a stdio server whose work is done by the test that listens at
// the given address. It exits when either side closes. With no second argument, it
// first prints a line that is not protocol, as careless servers do.
package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"os"
)

func main() {
	conn, err := net.Dial("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	if len(os.Args) == 2 {
		fmt.Println("a log line, printed where only protocol belongs")
	}
	go func() {
		_, _ = io.Copy(conn, os.Stdin)
		os.Exit(0)
	}()
	_, _ = io.Copy(os.Stdout, conn)
	os.Exit(3)
}
