# frozen_string_literal: true

require "json"
require "msgpack"
require "open3"
require "socket"
require_relative "native_helper"

# The profiler reads the VM's own structures, through copies of stock Ruby's headers.
class TestDatadog < NativeTest
  WORKERS = %w[first_worker second_worker third_worker].freeze
  ENDPOINTS = ["GET /first", "GET /second", "GET /third"].freeze
  ENVIRONMENT = {
    "DD_PROFILING_ENABLED" => "true",
    "DD_PROFILING_ALLOCATION_ENABLED" => "true",
    "DD_INSTRUMENTATION_TELEMETRY_ENABLED" => "false",
    "DD_REMOTE_CONFIGURATION_ENABLED" => "false",
    "DD_CRASHTRACKING_ENABLED" => "false",
    "DD_TRACE_STARTUP_LOGS" => "false"
  }.freeze

  # Stands in for Datadog's agent, and keeps the bodies that it gets by path.
  class Agent
    attr_reader :bodies

    def initialize
      @bodies = Hash.new { |bodies, path| bodies[path] = [] }
      @listener = TCPServer.new("127.0.0.1", 0)
      Thread.new { loop { Thread.new(@listener.accept) { |socket| answer(socket) } } }
    end

    def url = "http://127.0.0.1:#{@listener.local_address.ip_port}"

    private

    def answer(socket)
      head = socket.gets("\r\n\r\n")
      @bodies[head.split[1]] << (head.match?(/^transfer-encoding: chunked/i) ? read_chunks(socket) : socket.read(head[/^content-length: (\d+)/i, 1].to_i))
      socket.write("HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}")
    ensure
      socket.close
    end

    def read_chunks(socket)
      Enumerator.produce { socket.read(socket.gets.hex).tap { socket.gets } }.take_while { |chunk| !chunk.empty? }.join
    end
  end

  SETTINGS.each do |kind, settings|
    define_method(:"test_a_profile_and_each_strand_s_trace_reach_the_agent_in_#{kind.tr(" ", "_")}") do
      bodies = run_app(*(kind == "light threads" ? "light" : settings&.to_json))
      profiles = bodies["/profiling/v1/input"].map { |form| profile(form) }.join
      assert_empty((WORKERS + ENDPOINTS).reject { |name| profiles.include?(name) })
      assert_equal(WORKERS.zip(ENDPOINTS).map { |worker, endpoint| [["query", worker], ["request", endpoint]] }, traces(bodies["/v0.4/traces"]))
      assert_empty bodies.keys.grep(/telemetry|config/)
    end
  end

  private

  # The app gets none of the user's own settings for Datadog.
  def run_app(*)
    agent = Agent.new
    environment = ENV.slice("GEM_HOME", "PATH").merge(ENVIRONMENT, "DD_TRACE_AGENT_URL" => agent.url)
    Open3.popen2e(environment, RbConfig.ruby, File.join(__dir__, "datadog_app.rb"), *, unsetenv_others: true) do |_input, output, child|
      text = Thread.new { output.read }
      Process.kill(:KILL, child.pid) unless child.join(TIME_LIMIT - 1)
      assert_predicate child.value, :success?, text.value[0, 2000]
    end
    agent.bodies
  end

  # The pprof file in a multipart form. It holds the name of each method and endpoint that was sampled.
  def profile(form)
    packed = form.split("\r\n#{form.lines.first.chomp}").grep(/filename="profile.pprof"/).first.split("\r\n\r\n", 2).last
    Open3.capture2("zstd", "-d", stdin_data: packed, binmode: true).first
  end

  def traces(bodies) = bodies.flat_map { |body| MessagePack.unpack(body) }.map { |spans| spans.map { |span| span.values_at("name", "resource") }.sort }.sort
end
