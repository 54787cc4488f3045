# frozen_string_literal: true

# A small app for test_puma.rb and test_stripe.rb. A request waits by connecting to the test, at `port`.
require "json"
require "rack/timeout/base"
require "socket"

module Workers
  def self.call(env)
    request = Rack::Request.new(env)
    body = public_send(request.path_info.delete_prefix("/"), **request.params.transform_keys(&:to_sym))
    [200, {}, body.is_a?(Hash) ? [JSON.generate(body)] : body]
  end

  def self.state = { pid: Process.pid, class: Thread.current.class.name, native: Thread.current.native_thread_id }
  def self.settings = { offload_threshold: Fiber.scheduler.offload_threshold }

  def self.echo(text:)
    Thread.current[:text] = text
    sleep 0.001
    { text: Thread.current[:text], **state }
  end

  def self.held(port:) = { text: TCPSocket.open("127.0.0.1", port, &:read), **state }
  def self.stream(port:) = Enumerator.new { |body| TCPSocket.open("127.0.0.1", port) { |test| test.each_line { |line| body << line } } }
  def self.customer(id:) = { id: Stripe::Customer.retrieve(id).id, worker: Thread.current.object_id }
end

if ENV["STRIPE_URL"]
  require "stripe"
  Stripe.api_base = ENV.fetch("STRIPE_URL")
  Stripe.api_key = "sk_test"
  Stripe.enable_telemetry = false
  Stripe.max_network_retries = 0
  Stripe.ca_store # Loading it changes the key under which the gem keeps a connection.
end

map("/impatient") { run Rack::Timeout.new(Workers, service_timeout: 0.2) }
run Workers
