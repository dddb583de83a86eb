package policy

import (
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// Cache compiles each method's policy once.
type Cache struct {
	// Configured holds what Go code says, by full method name.
	Configured map[string]Config
	// OwnKeys applies Config.OwnKeys to every method.
	OwnKeys bool
	// Vet, if set, may find further fault with a policy.
	Vet func(*Policy) error

	mu       sync.Mutex // held to replace policies
	policies atomic.Pointer[map[string]*Policy]
}

// For returns the policy for a call. request is nil if it is not a message.
func (c *Cache) For(method string, request proto.Message) *Policy {
	var desc protoreflect.MessageDescriptor
	if request != nil {
		desc = request.ProtoReflect().Descriptor()
	}
	if policies := c.policies.Load(); policies != nil {
		// Paths work only on the descriptor that they were compiled for.
		if p := (*policies)[method]; p != nil && (p.Request == desc || desc == nil) {
			return p
		}
	}
	p := c.compile(method, desc)
	c.mu.Lock()
	defer c.mu.Unlock()
	policies := map[string]*Policy{}
	if old := c.policies.Load(); old != nil {
		policies = maps.Clone(*old)
	}
	policies[method] = p
	c.policies.Store(&policies)
	return p
}

// Known returns the policy of a method that is linked in or configured, or
// nil. Unlike For, it keeps nothing for a name that a stranger made up.
func (c *Cache) Known(method string) *Policy {
	if _, configured := c.Configured[method]; !configured && findMethod(method, nil) == nil {
		return nil
	}
	return c.For(method, nil)
}

func (c *Cache) compile(method string, request protoreflect.MessageDescriptor) *Policy {
	config := c.Configured[method]
	config.OwnKeys = config.OwnKeys || c.OwnKeys
	p := Compile(Source{Method: method, Descriptor: findMethod(method, request), Request: request, Config: config})
	if p.Err == nil && c.Vet != nil {
		p.Err = c.Vet(p)
	}
	return p
}

// findMethod looks among the linked files and, for a dynamic server, beside the request.
func findMethod(method string, request protoreflect.MessageDescriptor) protoreflect.MethodDescriptor {
	serviceName, name := splitMethod(method)
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(serviceName)
	service, _ := found.(protoreflect.ServiceDescriptor)
	if service == nil && request != nil && request.ParentFile() != nil && request.ParentFile().Package() == serviceName.Parent() {
		service = request.ParentFile().Services().ByName(serviceName.Name())
	}
	if service == nil {
		return nil
	}
	return service.Methods().ByName(name)
}

func splitMethod(method string) (service protoreflect.FullName, name protoreflect.Name) {
	before, after, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/")
	return protoreflect.FullName(before), protoreflect.Name(after)
}

// FullMethod returns a method's name as gRPC has it, from that or from the
// forms that tools print: without the first slash, or with a dot for the second.
func FullMethod(name string) (string, error) {
	method := strings.TrimPrefix(strings.TrimSpace(name), "/")
	if dot := strings.LastIndexByte(method, '.'); dot >= 0 && !strings.Contains(method, "/") {
		method = method[:dot] + "/" + method[dot+1:]
	}
	if method = "/" + method; !methodForm.MatchString(method) {
		return "", fmt.Errorf("%.100q is not a full method name such as /orders.v1.OrderService/CreateOrder", name)
	}
	serviceName, _ := splitMethod(method)
	if _, err := protoregistry.GlobalFiles.FindDescriptorByName(serviceName); err == nil && findMethod(method, nil) == nil {
		return "", fmt.Errorf("%s has no method for %.100q", serviceName, name)
	}
	return method, nil
}
