// Package connectidem guards connect-go servers and gives keys to connect-go
// clients, over the Connect, gRPC and gRPC-Web protocols. The guard, rules and
// wire contract are those of the root package, so Connect and grpc-go servers on
// one store guard together.
//
// In a program that imports it, the root package reads a *connect.Error as it
// does a gRPC status, and connect.CodeOf reads a step's error.
package connectidem

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/guard"
	"github.com/idempotency/idempotency/internal/incoming"
	"github.com/idempotency/idempotency/internal/wire"
)

// NewServerInterceptor returns the guard's interceptor for handlers. List it after
// authentication and authorisation: a replay never reaches what comes later.
// Scope and key functions see the request's HTTP headers as incoming gRPC metadata.
func NewServerInterceptor(g *idempotency.Guard) connect.Interceptor {
	engine := guard.Of(g)
	return connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, request connect.AnyRequest) (response connect.AnyResponse, _ error) {
			info, ok := connect.CallInfoForHandlerContext(ctx)
			if !ok || request.Spec().IsClient {
				return nil, misuse("NewServerInterceptor belongs on a handler")
			}
			call := incoming.HTTPCall{
				Method: info.Spec().Procedure, Request: request.Any(),
				RequestHeader: request.Header(), Header: info.ResponseHeader(), Trailer: info.ResponseTrailer(),
			}
			reply := incoming.ServeHTTP(ctx, engine, call, func(ctx context.Context) incoming.HTTPReply {
				own, err := next(ctx, request)
				if err != nil {
					return incoming.HTTPReply{Err: err, Trailer: ownMeta(err)}
				}
				response = own
				return incoming.HTTPReply{Response: own.Any(), Header: own.Header(), Trailer: own.Trailer()}
			})
			if failure, ok := errors.AsType[*connect.Error](toConnect(reply.Err)); ok && reply.Guarded {
				failure = newError(toStatus(failure), reply.Err) // a copy, since a handler may share its errors
				wire.DropGuardEntries(failure.Meta())
				return nil, failure
			} else if reply.Err != nil {
				return nil, toConnect(reply.Err)
			} else if response == nil || response.Any() != reply.Response {
				response = storedResponse{connect.NewResponse(new(struct{})), reply.Response}
			}
			return response, nil
		}
	})
}

// storedResponse stands in for a *connect.Response, whose type parameter an interceptor cannot name.
type storedResponse struct {
	connect.AnyResponse
	message any
}

func (r storedResponse) Any() any { return r.message }

// Check is [idempotency.Guard.Check] for services named as in their generated
// constants, such as "orders.v1.OrderService".
func Check(ctx context.Context, g *idempotency.Guard, services ...string) (guarded, unguarded []string, err error) {
	server := serviceInfo{}
	for _, name := range services {
		name = strings.Trim(name, "/ ")
		found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name))
		service, ok := found.(protoreflect.ServiceDescriptor)
		if !ok {
			return nil, nil, fmt.Errorf("connectidem: the program has no service named %q", name)
		}
		var info grpc.ServiceInfo
		for i := range service.Methods().Len() {
			info.Methods = append(info.Methods, grpc.MethodInfo{Name: string(service.Methods().Get(i).Name())})
		}
		server[name] = info
	}
	return g.Check(ctx, server)
}

type serviceInfo map[string]grpc.ServiceInfo

func (s serviceInfo) GetServiceInfo() map[string]grpc.ServiceInfo { return s }
