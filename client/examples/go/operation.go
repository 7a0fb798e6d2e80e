// Routes and restarts, which make calls safe behind a proxy with several daemons.

package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"log"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// With pauses that double from 25 ms, these take 13 s.
const retries = 9

// operate runs calls that share buffers. They carry one route, so a proxy sends them to one daemon.
// If that daemon is lost, or does not know a buffer, all of them start again.
func operate[T any](ctx context.Context, route string, calls func(context.Context) (T, error)) (T, error) {
	for attempt := 0; ; attempt++ {
		result, err := calls(metadata.AppendToOutgoingContext(ctx, "quantd-route", route))
		code := status.Code(err)
		if code != codes.Aborted && code != codes.Unavailable || attempt == retries {
			return result, err
		}
		log.Printf("starting again after %v", err)
		if code == codes.Unavailable {
			route = randomID()
		}
		select {
		case <-time.After(25 * time.Millisecond << attempt):
		case <-ctx.Done():
			return result, ctx.Err()
		}
	}
}

func randomID() string {
	id := make([]byte, 16)
	if _, err := rand.Read(id); err != nil {
		panic(err)
	}
	return hex.EncodeToString(id)
}

// asUnavailable gives that code to the other ways in which a proxy reports a lost daemon. A failure
// from the daemon itself has a request id in its trailer.
func asUnavailable(err error, trailer metadata.MD) error {
	failure, isStatus := status.FromError(err)
	vague := failure.Code() == codes.Internal || failure.Code() == codes.Unknown
	if isStatus && vague && len(trailer.Get("quantd-request-id")) == 0 {
		return status.Error(codes.Unavailable, failure.Message())
	}
	return err
}

// unaryErrors and streamErrors are interceptors that pass every failure through asUnavailable.
func unaryErrors(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	var trailer metadata.MD
	err := invoke(ctx, method, request, reply, conn, append(options, grpc.Trailer(&trailer))...)
	return asUnavailable(err, trailer)
}

func streamErrors(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, options...)
	if err != nil {
		return nil, err
	}
	return interceptedStream{stream}, nil
}

type interceptedStream struct{ grpc.ClientStream }

func (s interceptedStream) RecvMsg(reply any) error {
	if err := s.ClientStream.RecvMsg(reply); err != nil {
		return asUnavailable(err, s.Trailer())
	}
	return nil
}
