package connectidem

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"reflect"
	"sync/atomic"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/outgoing"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// NewClientInterceptor is [idempotency.UnaryClientInterceptor] for Connect clients.
// To choose a call's key, set its Idempotency-Key header or use [Call].
func NewClientInterceptor(options ...idempotency.ClientOption) connect.Interceptor {
	client := outgoing.NewClient(options)
	return connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, request connect.AnyRequest) (response connect.AnyResponse, _ error) {
			if !request.Spec().IsClient {
				return nil, misuse("NewClientInterceptor belongs on a client")
			}
			call := outgoing.Call{Method: request.Spec().Procedure, Request: policy.Message(request.Any())}
			if given, ok := ctx.Value(callKey{}).(*callOptions); ok && (given.message == nil || given.message == reflect.TypeOf(request.Any())) {
				given.taken.Store(true)
				call.CallOption, ctx = given.options, context.WithValue(ctx, callKey{}, nil)
			}
			result := client.Do(ctx, call, wire.FromHTTP(request.Header()).Get, func(ctx context.Context, plan outgoing.Plan) (a outgoing.Attempt) {
				// A failed dial alone proves nothing: net/http redials by itself when a
				// connection breaks under a request that has a key.
				var connected atomic.Bool
				ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }})
				response, a.Err = next(ctx, planned(request, plan, client.Entry))
				network, isNetwork := errors.AsType[*net.OpError](a.Err)
				a.Connected = connected.Load() || !isNetwork || network.Op != "dial"
				if failure, ok := errors.AsType[*connect.Error](a.Err); ok {
					a.Trailer = wire.FromHTTP(failure.Meta())
				}
				return a
			})
			return response, toConnect(result.Err)
		}
	})
}

// planned applies a plan to a copy, so that a request which is sent again does not keep this call's key.
func planned(request connect.AnyRequest, plan outgoing.Plan, entry string) connect.AnyRequest {
	if plan.Request == nil && plan.EntryKey == "" && !plan.Replay && (plan.Repeatable || request.Header().Get(entry) == "") {
		return request
	}
	r := plannedRequest{request, request.Any(), request.Header().Clone()}
	if plan.Request != nil {
		r.message = plan.Request
	}
	if plan.Replay {
		r.header.Set(wire.ReplayEntry, "true")
	}
	if plan.EntryKey != "" {
		r.header.Del(entry)
		wire.AddToHTTP(r.header, metadata.Pairs(entry, plan.EntryKey))
	}
	if values := r.header.Values(entry); values != nil && !plan.Repeatable {
		// net/http resends a request that has this header, but looks only for its canonical spelling.
		r.header.Del(entry)
		r.header[entry] = values
	}
	return r
}

type plannedRequest struct {
	connect.AnyRequest
	message any
	header  http.Header
}

func (r plannedRequest) Any() any            { return r.message }
func (r plannedRequest) Header() http.Header { return r.header }

type callKey struct{}

type callOptions struct {
	options outgoing.CallOption
	// message, if known, tells the call from others that an outer interceptor makes.
	message reflect.Type
	taken   atomic.Bool
}

// Call calls a client's method with the root package's call options, such as
// [idempotency.UseKey] and [idempotency.DeriveKey]. The client must have [NewClientInterceptor].
//
//	order, err := connectidem.Call(ctx, orders.CreateOrder, request, idempotency.NewKey())
func Call[Request, Response any](ctx context.Context, method func(context.Context, Request) (Response, error), request Request, options ...grpc.CallOption) (zero Response, _ error) {
	own, rest := outgoing.TakeOptions(options)
	if len(rest) > 0 {
		return zero, misuse("Call takes only the call options of package idempotency")
	}
	given := &callOptions{options: own}
	if wrapped, ok := any(request).(connect.AnyRequest); ok {
		given.message = reflect.TypeOf(wrapped.Any())
	} else if policy.Message(request) != nil {
		given.message = reflect.TypeOf(request)
	}
	response, err := method(context.WithValue(ctx, callKey{}, given), request)
	if err == nil && !given.taken.Load() {
		return zero, misuse("the call ran without its options, because its client lacks NewClientInterceptor")
	}
	return response, err
}
