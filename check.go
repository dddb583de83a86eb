package idempotency

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/store"
)

// Check finds at start-up what would otherwise fail a call or slip past the
// guard: rules that cannot work, rules on streaming methods, a prefix shared by
// different message types, settings for a method that server does not have, and
// a store that is unfit or out of reach. Call it once the services are registered.
//
// It also sorts the server's methods into those that a rule guards and the
// rest, which are guarded only when a call carries a key. It cannot see whether
// the interceptor is installed.
func (g *Guard) Check(ctx context.Context, server *grpc.Server) (guarded, unguarded []string, err error) {
	var policies []*policy.Policy
	var faults []error
	for service, info := range server.GetServiceInfo() {
		for _, method := range info.Methods {
			p := g.core.Policies.For("/"+service+"/"+method.Name, nil)
			if p.Declared && !p.Streaming && (method.IsClientStream || method.IsServerStream) {
				faults = append(faults, fmt.Errorf("%s: %w", p.Method, policy.ErrStreaming))
			}
			policies, faults = append(policies, p), append(faults, g.checkKeyField(ctx, p))
		}
	}
	for method := range g.core.Policies.Configured {
		if !slices.ContainsFunc(policies, func(p *policy.Policy) bool { return p.Method == method }) {
			faults = append(faults, fmt.Errorf("%s: it is configured, but the server has no such method", method))
		}
	}
	guarded, unguarded, err = policy.Audit(policies)
	if err = errors.Join(append(faults, err, g.checkStore(ctx))...); err != nil {
		err = fmt.Errorf("idempotency: %w", err)
	}
	return guarded, unguarded, err
}

// checkKeyField finds a misspelt KeyFromField by trying it on an empty request.
func (g *Guard) checkKeyField(ctx context.Context, p *policy.Policy) error {
	find := g.keyFuncs[p.Method]
	if find == nil || p.Request == nil {
		return nil
	}
	// The user's own function may rely on what only a real call has.
	defer func() { _ = recover() }()
	if _, err := find(ctx, dynamicpb.NewMessage(p.Request)); errors.Is(err, errKeyField) {
		return fmt.Errorf("%s: %w", p.Method, err)
	}
	return nil
}

// checkStore tries a read and a write, as well as any check of the store's own.
func (g *Guard) checkStore(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeouts*g.core.StoreTimeout)
	defer cancel()
	if err := store.Probe(ctx, g.core.Store); err != nil {
		return fmt.Errorf("the store is unfit: %w", err)
	}
	return nil
}

// checkTimeouts allows for first connections.
const checkTimeouts = 5
