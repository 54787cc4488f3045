# frozen_string_literal: true

require "pg"
require_relative "guide"
require_relative "ruby_servers"

# The app in rails/, in production mode, under a real server.
class RailsServer < RackServer
  APP = File.join(__dir__, "rails")

  def prepare
    @database = PostgresServer.instance
    serve(File.join(APP, "config.ru"))
  end

  private

  def environment = { "RAILS_ENV" => "production", "DATABASE_URL" => @database.url }
end

class ItsiServer < RailsServer
  # By default Itsi listens on every address.
  def prepare
    super
    write("Itsi.rb", <<~RUBY)
      bind "http://#{HOST}:#{@port}"
      workers 1
      preload true
      #{settings}
    RUBY
  end

  private

  def command = program("itsi-server", "itsi")
end

class ItsiThreads < ItsiServer
  private

  def settings = %(rackup_file "config.ru"\nthreads 20\nruby_thread_request_backlog_size 1000)
end

class ItsiFibers < ItsiServer
  private

  def settings = Guide.code("Itsi: a fiber for each request")
end

# Itsi takes the name of a class, so the scheduler's settings go in a subclass.
class ItsiTunedFibers < ItsiFibers
  private

  def settings = super + Guide.code("Keep slow requests from delaying others")
end

class PumaLightWorkers < RailsServer
  def prepare
    super
    write("puma.rb", Guide.code("Puma: light workers"))
  end

  private

  def command = [*program("puma", "puma"), "--config", "puma.rb", "--bind", "tcp://#{HOST}:#{@port}", "--workers", "0"]
end

# With one thread, each request gets whatever the last one left there.
class PumaServer < RailsServer
  private

  def command = [*program("puma", "puma"), "--bind", "tcp://#{HOST}:#{@port}", "--threads", "1:1", "--workers", "0"]
end
