# frozen_string_literal: true

require "net/http"
require "pg"
require "rbconfig"
require_relative "servers"

# The app in rails/, in production mode, under a real server.
class RailsServer < Server
  APP = File.join(__dir__, "rails")

  def prepare = @database = PostgresServer.instance
  def connect(&) = Net::HTTP.start(HOST, @port, nil, max_retries: 0, &)
  def output = File.readlines(log).last(20).join

  private

  def user = {}
  def environment = { "RAILS_ENV" => "production", "DATABASE_URL" => @database.url }
  def kill_signal = :KILL
  def program(gem, name) = [RbConfig.ruby, "-e", "load Gem.activate_bin_path(#{gem.dump}, #{name.dump})", "--"]

  def ready?
    connect { |http| http.get("/state") }
  rescue SystemCallError, EOFError
    false
  end
end

class ItsiServer < RailsServer
  # By default Itsi listens on every address.
  def prepare
    super
    write("Itsi.rb", <<~RUBY)
      bind "http://#{HOST}:#{@port}"
      workers 1
      preload true
      rackup_file #{File.join(APP, "config.ru").dump}
      #{settings}
    RUBY
  end

  private

  def command = program("itsi-server", "itsi")
end

class ItsiThreads < ItsiServer
  private

  def settings = "threads 20"
end

class ItsiFibers < ItsiServer
  private

  def settings = 'fiber_scheduler "Fiber::BuiltinScheduler"'
end

# Itsi takes the name of a class, so the scheduler's settings go in a subclass.
class ItsiTunedFibers < ItsiServer
  private

  def settings = <<~RUBY
    class ::TunedScheduler < Fiber::BuiltinScheduler
      def initialize
        super
        self.time_slice = 0.005
        self.offload_threshold = 0.001
      end
    end
    fiber_scheduler "TunedScheduler"
  RUBY
end

# With one thread, each request gets whatever the last one left there.
class PumaServer < RailsServer
  private

  def command = [*program("puma", "puma"), "--bind", "tcp://#{HOST}:#{@port}", "--threads", "1:1", "--workers", "0", File.join(APP, "config.ru")]
end
